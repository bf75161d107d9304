"""Operations, the arms that compute them, and the comparison of arms."""
