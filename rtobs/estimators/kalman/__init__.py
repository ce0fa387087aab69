"""The extended Kalman filter, and the moving-horizon estimator that is made of its stages."""
