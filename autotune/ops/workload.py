def load_workload(name: str) -> str:
    return name
