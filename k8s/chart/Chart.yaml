apiVersion: v2
name: sirtaki
description: One Sirtaki training job, with shared storage, data staging, TensorBoard and Jupyter as options
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
