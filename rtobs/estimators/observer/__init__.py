"""The Luenberger and neural observers, which differ only in their network.

correct:  r = y - h(x);  (x, z) += network(r, z)      z: filter states, whose true value is 0
predict:  x += F x + G terms(x, u)                    exact for the linear part; terms are held
"""
