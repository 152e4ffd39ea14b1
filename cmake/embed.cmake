# Writes INPUT to OUTPUT as a C++ raw string literal, for `#include "<name>.inc"`.
file(READ "${INPUT}" text)
file(WRITE "${OUTPUT}" "R\"embedded(${text})embedded\"\n")
