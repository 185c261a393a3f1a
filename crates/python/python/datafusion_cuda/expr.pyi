from datafusion.expr import *
