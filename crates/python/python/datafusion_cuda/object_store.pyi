from datafusion.object_store import *
