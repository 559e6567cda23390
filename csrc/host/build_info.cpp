// For `python -m torch_fi_ops`: the GPU code that this build holds, in nvcc's names.
extern "C" __attribute__((visibility("default"))) const char* fi_architectures() { return FI_ARCHITECTURES; }
