"""sql.py duckdb|csv|spark|pyarrow FOLDER SQL...: prints the rows of each query over a folder of tables."""

import json
import re
import sys
from pathlib import Path

engine, folder, *queries = sys.argv[1:]
tables = [table.name for table in Path(folder).iterdir()]

if engine == "spark":
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[2]").config("spark.driver.bindAddress", "127.0.0.1")
    spark = spark.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", "false")
    spark = spark.config("spark.sql.shuffle.partitions", "4").getOrCreate()
    for table in tables:
        if any(re.search(rf"\b{table}\b", query) for query in queries):
            spark.read.parquet(f"{folder}/{table}").createOrReplaceTempView(table)
    answers = [spark.sql(query).collect() for query in queries]
else:
    import duckdb

    duckdb.sql("SET TimeZone = 'UTC'")
    for table in tables:
        if engine == "pyarrow":
            import pyarrow.dataset

            duckdb.register(table, pyarrow.dataset.dataset(f"{folder}/{table}", partitioning="hive").to_table())
        else:
            files = f"{folder}/{table}/**/*.{'csv' if engine == 'csv' else 'parquet'}"
            duckdb.sql(f"CREATE VIEW {table} AS FROM '{files}'")
    answers = [duckdb.sql(query).fetchall() for query in queries]
json.dump(answers, sys.stdout, default=str)
