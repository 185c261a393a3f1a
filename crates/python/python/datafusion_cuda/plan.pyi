from datafusion.plan import *
