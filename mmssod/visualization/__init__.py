"""Drawing boxes and creating figures."""
