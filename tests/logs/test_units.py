import math
import subprocess
import sys

import pytest

from rtobs.logs.units import conversion


@pytest.mark.parametrize(
    ("stated", "own", "two_is"),
    [
        ("km/h", "m/s", 2 / 3.6),
        ("°C", "K", 275.15),
        ("deg F", "degC", -30 / 1.8),
        ("C", "K", 275.15),
        ("mAh", "C", 7.2),
        ("g", "m/s^2", 19.6133),
        ("mg", "m/s2", 0.0196133),
        ("g", "kg", 0.002),
        ("ft", "m", 0.6096),
        ("hPa", "Pa", 200),
        ("dps", "rad/s", math.pi / 90),
        ("RPM", "rad/s", math.pi / 15),
        ("rev/s", "°/s", 720),
        ("mNm", "N m", 0.002),
        ("N-m", "N.m", 2),
        ("nm", "mm", 2e-6),
        ("mG", "uT", 0.2),
        ("gauss", "uT", 200),
        ("m s-2", "m/s²", 2),
        ("%", "1", 0.02),
        ("Volt", "mV", 2000),
        ("RAD/S", "rad/s", 2),
        ("ticks", "Ticks", 2),
        ("-", "V", 2),
    ],
)
def test_units_as_engineers_write_them(stated, own, two_is):
    scale, offset = conversion(stated, own)
    assert 2 * scale + offset == pytest.approx(two_is, rel=1e-11)


@pytest.mark.parametrize(
    ("stated", "own"),
    [("Hz", "rad/s"), ("counts", "rad"), ("V", "A"), ("MW", "mW"), ("LSB", "g"), ("9^9^9^9", "m")],
)
def test_a_doubtful_conversion_is_refused(stated, own):
    with pytest.raises(ValueError):
        conversion(stated, own)


def test_equal_units_do_not_start_pint():
    code = "import sys, rtobs.logs.units as u; u.conversion('N m', 'Nm');print(*sys.modules)"
    assert "pint" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
