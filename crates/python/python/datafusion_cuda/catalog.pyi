from datafusion.catalog import *
