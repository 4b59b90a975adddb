// compile_cuda SOURCE N ARCHITECTURE: prints the entry's name and the image of `test<N>`.

#include <iostream>

#include "gpu/sources.h"
#include "launchers/cuda/compiler.h"

using namespace mlx_paged::gpu;

// The source stands in for its header's name.
std::string_view mlx_paged::gpu::cuda_source(std::string_view header) {
  return header;
}

int main(int, char** arguments) {
  const Kernel kernel{arguments[1], "test", {std::stoi(arguments[2])}, {}, 32};
  const Cubin cubin = compile_cuda(kernel, 0, std::stoi(arguments[3]));
  std::cout << cubin.entry << " " << cubin.image;
}
