"""Makes features in SQL, scores them in PyTorch, and joins the scores back, all on the GPU.

tpcgen-cli tpch parquet -s 1 -o tables && python scores.py tables
"""

import sys

import torch
from datafusion_cuda import SessionContext, to_device

ctx = SessionContext()
for table in ("customer", "orders"):
    ctx.register_parquet(table, f"{sys.argv[1]}/{table}.parquet")

totals = ctx.sql("""
    SELECT o_custkey AS id, CAST(ln(count(*)) AS REAL) AS orders,
           CAST(ln(sum(CAST(o_totalprice AS DOUBLE))) AS REAL) AS spent
    FROM orders GROUP BY o_custkey
""")
features = to_device(totals)

model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Sigmoid()).cuda()
with torch.no_grad():
    inputs = torch.stack([torch.from_dlpack(features[name]) for name in ("orders", "spent")], dim=1)
    scores = model(inputs).squeeze(1)

ctx.from_device({"id": features["id"], "score": scores}, "scores")
ctx.sql("""
    SELECT c_mktsegment, avg(score) AS score FROM customer JOIN scores ON c_custkey = id
    GROUP BY c_mktsegment ORDER BY score DESC
""").show()
