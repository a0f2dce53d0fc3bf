"""Hide the GPU from each process that a test starts, so that device="auto" is "cpu" there too.

Setting the variable in the test process instead would also hide the GPU from its own PyTorch.
"""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
