import pytest

from _fbsde_q_command import main


def test_solve_prints_the_report(capsys):
    assert main(["solve", "merton", "--eps", "1e-2"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("converged")
    assert "network" in output


@pytest.mark.parametrize(("eps", "cause"), [("-1", "eps must be"), ("1e-9", "float64")])
def test_a_failure_is_one_message(eps, cause, capsys):
    assert main(["solve", "lq", "--eps", eps]) == 1
    assert cause in capsys.readouterr().err


def test_an_unknown_name_lists_the_gallery(capsys):
    with pytest.raises(SystemExit):
        main(["solve", "pendulm", "--eps", "1"])
    assert "uncertain_volatility" in capsys.readouterr().err
