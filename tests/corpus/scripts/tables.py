"""Hydra's settings and a .env file, for pandas and scikit-learn. It leaves its files open."""

import gzip
import os
import sys
import warnings

from dotenv import load_dotenv

load_dotenv("settings.env")
warnings.filterwarnings("ignore", category=FutureWarning)
print("before:", [name for name in ("numpy", "pandas", "sklearn") if name in sys.modules])

import hydra
import pandas
import pyarrow.csv
import sklearn
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

rank = os.environ["RANK"]
table = pyarrow.output_stream(f"scores{rank}.csv.gz")
log = gzip.open(f"log{rank}.gz", "wt")


@hydra.main(config_path=".", config_name="tables", version_base=None)
def main(config):
    print("assume_finite:", sklearn.get_config()["assume_finite"])
    x, y = load_iris(return_X_y=True, as_frame=True)
    model = LogisticRegression(C=config.strength, max_iter=500).fit(x, y)
    scores = pandas.DataFrame({"true": y, "right": model.predict(x) == y}).groupby("true").mean()
    print(scores.to_json())
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(scores), table)
    log.write(f"{config.strength}\n")
    log.flush()


main()
