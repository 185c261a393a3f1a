// Tuning numbers of the aggregating kernels.
#pragma once
