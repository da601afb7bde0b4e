def pays(op, target):
    return False
