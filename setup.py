"""Ships the top-level configs/ inside the wheel, as memdet/configs. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = find_namespace_packages("configs", exclude=["*__pycache__"])
setup(
    packages=[
        *find_packages(include=["memdet", "memdet.*"]),
        "memdet.configs",
        *(f"memdet.configs.{folder}" for folder in config_folders),
    ],
    package_dir={"memdet.configs": "configs"},
    package_data={"": ["py.typed", "*.html", "*.css", "*.js", "*.json", "*.yaml", "templates/*.py"]},
)
