// Serves a model from `ps.onnx.export`, with no Python. Each line of the standard input holds the
// token ids of one query, and is answered by a line with the model's first output.
//
//   c++ -std=c++17 onnx_serve.cpp -I"$ONNXRUNTIME_INCLUDE" -lonnxruntime -o serve
//   echo 101 1037 2204 2143 102 | ./serve ./libpopsparse.onnxruntime.so model.onnx
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <iterator>
#include <sstream>

static void answer(Ort::Session &session, const std::string &line) {
  std::istringstream words(line);
  std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {}), mask(ids.size(), 1);
  if (ids.empty() || !words.eof())
    throw std::invalid_argument("expected token ids, got: " + line);

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const int64_t shape[] = {1, int64_t(ids.size())};
  const char *const inputNames[] = {"input_ids", "attention_mask"};
  const Ort::Value inputs[] = {
      Ort::Value::CreateTensor(memory, ids.data(), ids.size(), shape, 2),
      Ort::Value::CreateTensor(memory, mask.data(), mask.size(), shape, 2)};
  const auto name = session.GetOutputNameAllocated(0, Ort::AllocatorWithDefaultOptions());
  const char *const outputName = name.get();

  // Any number of threads can call this at once.
  const auto outputs = session.Run(Ort::RunOptions(), inputNames, inputs, 2, &outputName, 1);
  const float *const values = outputs[0].GetTensorData<float>();
  const size_t count = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t n = 0; n < count; ++n)
    std::cout << (n ? " " : "") << values[n];
  std::cout << std::endl;
}

int main(int count, char **arguments) try {
  if (count != 3)
    throw std::invalid_argument("usage: serve LIBRARY MODEL");
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(environment, arguments[2], options);
  for (std::string line; std::getline(std::cin >> std::ws, line);)
    answer(session, line);
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
