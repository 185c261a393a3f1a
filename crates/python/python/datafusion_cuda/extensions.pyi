from datafusion.extensions import *
