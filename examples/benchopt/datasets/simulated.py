from benchopt import BaseDataset

import fastopt as fo


class Dataset(BaseDataset):
    name = "simulated"

    def get_data(self):
        X = fo.datasets.documents(5000, 2000)
        return {"X": X, "y": fo.datasets.planted_targets(X, "logistic")}
