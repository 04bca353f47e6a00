import numpy as np


def reference(a, b, bias, EPILOGUE):
    x = a @ b.T
    if EPILOGUE != "none":
        x += bias
    if EPILOGUE == "bias_gelu":
        # This equals x / 2 * (1 + tanh(y)), which would lose its precision for negative x.
        return x / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return np.maximum(x, 0) if EPILOGUE == "bias_relu" else x
