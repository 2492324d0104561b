"""The recommender, whose tables are on a parameter server."""

import argparse
import re

import example_jobs
import torch


def test_the_recommender_predicts_pairs_that_it_has_not_seen(servers, capsys):
    servers.start()
    recommender = example_jobs.module("recommender")
    pairs, likes = recommender.generate(200)
    assert len(pairs.unique(dim=0)) == len(pairs) and abs(likes.mean() - 0.5) < 0.05
    torch.set_num_threads(1)
    recommender.main(argparse.Namespace(users=200, epochs=4))
    assert float(re.findall(r"test accuracy: (.*)%", capsys.readouterr().out)[0]) > 85
