"""RUPL's uncertainty-aware regression (Eq. 7), on s = log sigma^2."""

from torch import Tensor

# Bounds sigma to [0.007, 148]. An edge with zero error would drive s to minus infinity.
MAX_LOG_VARIANCE = 10.0


def _clamp_log_variance(log_variance: Tensor) -> Tensor:
    return log_variance.float().clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE)


def log_variance_to_sigma(log_variance: Tensor) -> Tensor:
    """Convert log sigma^2 to sigma elementwise, in float32 and clamped."""
    return (_clamp_log_variance(log_variance) / 2).exp()


def uncertainty_loss(errors: Tensor, log_variance: Tensor, weight: float) -> Tensor:
    """Compute errors / sigma^2 + weight * log sigma^2.

    Args:
        errors: the smooth-L1 loss of each box edge, (N, 4).
        log_variance: the predicted log sigma^2, (N, 4).
        weight: lambda_unc, the weight of the log-variance regularizer.

    Returns:
        The loss of each edge, (N, 4).
    """
    log_variance = _clamp_log_variance(log_variance)
    return errors * (-log_variance).exp() + weight * log_variance
