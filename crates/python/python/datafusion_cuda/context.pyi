from datafusion.context import *
