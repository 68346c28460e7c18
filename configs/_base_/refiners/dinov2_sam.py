# Pseudo boxes corrected by DINOv2 and SAM 2.1. A config moves this entry into `model`.
refiners = dict(patches=dict(type='PatchClassifierRefiner'), sam=dict(type='SamRefiner'))
