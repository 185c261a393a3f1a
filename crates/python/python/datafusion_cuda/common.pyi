from datafusion.common import *
