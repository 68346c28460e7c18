from mmssod.datasets.loader import build_batch_loader, iter_batches


def test_workers_are_forked_regardless_of_default_start_method():
    class UnpicklableDataset:  # Only a forked worker can use a local class.
        def __getitem__(self, index):
            return {'square': index**2}

    loader = build_batch_loader(UnpicklableDataset(), [2, 3], num_workers=1)
    assert list(iter_batches(loader)) == [{'square': 4}, {'square': 9}]
