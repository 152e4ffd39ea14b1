// Parses Python. What a kernel may use is decided later, so that dead branches can hold anything.
#pragma once

#include <memory>

#include "frontend/ast.h"

namespace deuteron::frontend {

/// The statements of `source`, as a Block. They may all be indented.
Node parse_statements(const std::shared_ptr<const Source>& source);

/// The one expression that a piece of `source->text` holds. It may span lines.
Node parse_expression(const std::shared_ptr<const Source>& source, std::string_view piece);

}  // namespace deuteron::frontend
