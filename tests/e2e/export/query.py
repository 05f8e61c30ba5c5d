"""query.py ENGINE DIST TRACE SQL...: prints the rows of each query by Perfetto's trace processor."""

import json
import subprocess
import sys

from perfetto.trace_processor.platform import PlatformDelegate
from perfetto.trace_processor.protos import ProtoFactory

engine, dist, trace, *queries = sys.argv[1:]
Stream = ProtoFactory(PlatformDelegate()).TraceProcessorRpcStream
requests = Stream()


def add(method):
    request = requests.msg.add(seq=len(requests.msg))
    request.request = getattr(request, method)
    return request


def cells(batch):
    texts = batch.string_cells if isinstance(batch.string_cells, str) else batch.string_cells.decode()
    values = {
        batch.CELL_VARINT: iter(batch.varint_cells),
        batch.CELL_FLOAT64: iter(batch.float64_cells),
        batch.CELL_STRING: iter(texts.split("\0")),
    }
    return [None if kind == batch.CELL_NULL else next(values[kind]) for kind in batch.cells]


with open(trace, "rb") as file:
    while data := file.read(1 << 20):
        add("TPM_APPEND_TRACE_DATA").append_trace_data = data
add("TPM_FINALIZE_TRACE_DATA")
for query in queries:
    add("TPM_QUERY_STREAMING").query_args.sql_query = query
replies = subprocess.run(["node", engine, dist], input=requests.SerializeToString(), stdout=subprocess.PIPE, check=True)

answers, found, width = [], [], 0
for reply in Stream.FromString(replies.stdout).msg:
    result = reply.query_result
    assert not (reply.fatal_error or reply.append_result.error or result.error), reply
    width = len(result.column_names) or width
    for batch in result.batch:
        found += cells(batch)
        if batch.is_last_batch:
            answers.append([found[at : at + width] for at in range(0, len(found), width)])
            found = []
assert len(answers) == len(queries)
json.dump(answers, sys.stdout)
