# Every target installs what it needs. docs/development.md says what each does.
.PHONY: install demo test matrix cassert soak fuzz bench package

install:
	@PG_CONFIG="$(PG_CONFIG)" scripts/install.sh

demo package:
	@scripts/$@.sh

test matrix cassert soak fuzz:
	@scripts/test.sh $@ $(ONLY)

bench:
	@scripts/bench.sh $(ONLY)
