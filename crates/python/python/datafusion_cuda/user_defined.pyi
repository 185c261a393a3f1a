from datafusion.user_defined import *
