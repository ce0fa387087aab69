from rtobs.targets.estimator_subject import EstimatorSubject


class ObserverSubject(EstimatorSubject):
    pass
