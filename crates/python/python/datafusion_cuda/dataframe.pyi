from datafusion.dataframe import *
