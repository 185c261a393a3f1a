from datafusion.functions import *
