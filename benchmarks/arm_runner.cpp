// Feed tokens to an exported program, and write the logits of each call to standard output.
//     arm_runner PROGRAM WEIGHTS CALL...     where a call is its position and its tokens, with spaces

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <iterator>
#include <sstream>

int main(int count, char** arguments) {
  using executorch::extension::make_tensor_ptr;
  executorch::extension::Module program(arguments[1], std::string(arguments[2]));
  for (int call = 3; call < count; ++call) {
    std::istringstream text(arguments[call]);
    int64_t position;
    text >> position;
    std::vector<int64_t> tokens{std::istream_iterator<int64_t>(text), {}};
    const int length = tokens.size();
    auto input = make_tensor_ptr({1, length}, tokens), start = make_tensor_ptr({1}, std::vector<int64_t>{position});
    auto outputs = program.forward({input, start});
    if (!outputs.ok()) {
      return 1;
    }
    const auto logits = outputs->at(0).toTensor();
    std::fwrite(logits.const_data_ptr(), 1, logits.nbytes(), stdout);
  }
}
