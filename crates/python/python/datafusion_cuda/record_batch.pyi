from datafusion.record_batch import *
