name: mpnb
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.10
  - cloudpickle>=3.1,<4
  - gymnasium>=1.0
  - ipykernel>=7
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - numpy>=2.0
  - pandas>=2.2
  - pip
  - psutil>=5.9
  - python-xxhash>=3.4
  - scikit-learn>=1.4
  - threadpoolctl>=3.5
