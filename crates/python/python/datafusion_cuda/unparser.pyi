from datafusion.unparser import *
