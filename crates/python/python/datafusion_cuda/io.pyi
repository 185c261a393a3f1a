from datafusion.io import *
