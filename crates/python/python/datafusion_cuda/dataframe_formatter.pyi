from datafusion.dataframe_formatter import *
