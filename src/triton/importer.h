// The class behind `import_function`. Its methods are spread over the files named below.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "triton/arithmetic.h"
#include "triton/dimensions.h"
#include "triton/flow.h"
#include "triton/hidden_masks.h"
#include "triton/import.h"

namespace deuteron::triton {

/// A pointer is an i64, as its `Origin` says. A descriptor has several *parts*: a pointer, whether
/// it pads with NaN, and then its sizes and its strides as i64.
class Importer {
 public:
  Importer(const Function& function, const Invocation& invocation, Caller& caller,
           const ir::Builder& builder);

  std::vector<ir::Value*> run();

 private:
  using Parts = std::vector<ir::Value*>;

  /// An op, with an axis for each of its dimensions.
  struct Step {
    const Op& op;
    Relation relation;
    Axes axes;

    Axes along(const Ints& dims) const;
    Axes operand_axes(size_t i) const { return along(relation.operands[i]); }
    Axes result_axes(size_t i = 0) const { return along(relation.results[i]); }
  };

  // import.cpp
  void bind_parameters();
  void import_block(const Block& block);
  Parts import_step(const Step& step);
  Parts parts(Id id, const Axes& axes);
  Parts parts(const Step& step, const Ids& ids, const std::vector<Ints>& dims, size_t first = 0);
  Parts zeros(const Type& type, const Axes& axes);
  void bind(const Ids& ids, const Parts& values);
  Term operand(const Step& step, size_t i);
  Term constant(DType dtype, ir::Number number);
  Term spread(const Term& x, const Axes& axes);
  Term lanes(const Axes& axes, size_t dim, DType dtype);
  const Type& type(Id id) const { return function_.type(id); }

  // import_tiles.cpp
  Parts lanewise(const Step& step);
  Term move_lanes(const Step& step);
  Term reshape(const Step& step);
  Term valid_lanes(const Step& step, size_t i, std::optional<int64_t> along = {});
  Parts split(const Step& step);
  Term concatenate(const Step& step);
  Term gather(const Step& step);
  Term histogram(const Step& step);
  Parts combine(const Step& step);
  Parts combine_valid(const Step& step, const Parts& arguments);
  Term dot(const Step& step);
  Parts assembly(const Step& step);

  // import_memory.cpp
  struct Place {
    Id pointer;
    Term offset;
    Term mask;
  };
  Term pointer_arithmetic(const Step& step);
  Term address(Id pointer, const Term& value);
  Term access(const Step& step);
  Place tile_of_descriptor(const Step& step, const Axes& axes);
  Parts make_descriptor(const Step& step);
  Term descriptor_access(const Step& step);
  ir::Tensor* locate(Place& place, DType dtype);
  Term load(Place place, DType dtype, const Axes& axes);
  Term load_afresh(Place place, DType dtype, const Axes& axes);
  Term update(Place place, Terms values, std::string update, const std::string& order);
  void assert_that(const Term& condition, const std::string& message);
  void assert_that(const Step& step);
  void print(const Step& step);

  // import_control.cpp
  Parts in_region(ir::Region& region, const std::function<Parts()>& action);
  Parts run_region(const Step& step, size_t region, const Parts& arguments);
  Parts branch(const Term& condition, const std::function<Parts(size_t arm)>& arm);
  Parts import_if(const Step& step);
  Parts import_for(const Step& step);
  Parts import_while(const Step& step);

  const Function& function_;
  const Invocation& invocation_;
  Caller& caller_;
  ir::Builder builder_;
  ir::Kernel& kernel_;
  Dimensions dimensions_;
  HiddenMasks hidden_masks_;
  std::vector<Origin> origins_;
  std::vector<Parts> held_;
  std::vector<const Op*> formulas_;
  std::vector<std::map<std::pair<Id, Axes>, Parts>> computed_;  // For each open region.
  bool may_have_failed_;
  bool is_in_combiner_ = false;
  bool is_in_while_ = false;
};

}  // namespace deuteron::triton
