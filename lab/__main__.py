"""Build all of the lab, and print where each piece is: python -m lab"""

from lab.built import FAMILIES, cuda_fusion, llama_server, real_model, standin_env, tiny_model

print(llama_server(), standin_env({})["GGML_BACKEND_PATH"], cuda_fusion(), sep="\n")
print(*map(tiny_model, FAMILIES), real_model("smollm"), real_model("granite"), sep="\n")
