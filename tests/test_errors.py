import pickle

from torchcrew.errors import UsageError


def test_a_usage_error_keeps_its_cause_and_remedy_apart_across_processes():
    error = pickle.loads(pickle.dumps(UsageError('RANK="a: b" is no number', "unset it")))
    assert (error.cause, error.remedy) == ('RANK="a: b" is no number', "unset it")
    assert str(error) == 'RANK="a: b" is no number: unset it'
