from datafusion.ipc import *
