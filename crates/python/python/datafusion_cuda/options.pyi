from datafusion.options import *
