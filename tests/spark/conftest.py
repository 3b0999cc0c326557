import os
import shutil
import sys
from pathlib import Path

import pyspark
import pytest

from holo.spark.frames import make_positional_names


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """A session with two executor processes, on loopback."""
    if not shutil.which("java"):
        pytest.skip("run under .ci/with-java")
    spark_home = tmp_path_factory.mktemp("spark")
    # The cluster's workers write into SPARK_HOME, which would be the installed package.
    for part in ("bin", "jars", "python"):
        (spark_home / part).symlink_to(Path(pyspark.__path__[0], part))
    (spark_home / "conf").mkdir()
    (spark_home / "RELEASE").touch()
    environment = {
        "SPARK_HOME": str(spark_home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
    }
    jvm_options = (
        "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # these JVMs are too short-lived to gain from more
    )
    options = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.master.rest.enabled": "false",
        "spark.driver.extraJavaOptions": jvm_options,
        "spark.executor.extraJavaOptions": jvm_options,
        "spark.default.parallelism": "2",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.leafNodeDefaultParallelism": "3",
        "spark.python.daemon.module": "preloaded_daemon",
        "spark.locality.wait": "0",
        "spark.shuffle.io.maxRetries": "0",
        "spark.sql.warehouse.dir": str(spark_home / "warehouse"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        session = (
            pyspark.sql.SparkSession.builder.master("local-cluster[2,1,1024]")
            .config(map=options)
            .getOrCreate()
        )
    yield session
    session.stop()


@pytest.fixture
def to_spark(spark):
    """Convert an Arrow table to a DataFrame with three partitions."""

    def convert_table(table):
        positional_table = table.rename_columns(make_positional_names(table.num_columns))
        return spark.createDataFrame(positional_table).toDF(*table.column_names)

    return convert_table
