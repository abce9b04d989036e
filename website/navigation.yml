# The site's sidebar. A page that is missing here fails the build.
root: README
subtrees:
  - caption: Learn
    entries:
      - file: docs/learn/README
      - file: docs/learn/gradient-descent
      - file: docs/learn/momentum
      - file: docs/learn/rmsprop
      - file: docs/learn/adam
      - file: docs/learn/low-precision
      - file: docs/learn/muon
      - file: docs/learn/manifolds
      - file: docs/learn/twiddles
      - file: docs/learn/rotary
      - file: docs/learn/exercises
      - file: docs/learn/explain
  - caption: Train with MLX
    entries:
      - file: docs/lora
      - file: docs/training
      - file: docs/choosing
      - file: docs/from-pytorch
      - file: docs/own-rules
      - file: docs/state
      - file: docs/records
      - file: docs/memory
      - file: docs/geometry
      - file: docs/hyperbolic
      - file: docs/hierarchies
      - file: docs/rotary
      - file: docs/performance
  - caption: Check an implementation
    entries:
      - file: docs/checking
      - file: docs/failures
      - file: docs/declarations
      - file: docs/protocol
      - file: docs/peers
  - caption: Look up
    entries:
      - file: docs/reference/README
        title: Rules
        entries:
          - glob: docs/reference/[a-z]*
      - file: docs/platforms
      - file: docs/dialects
      - file: docs/names
  - caption: API
    entries:
      - file: website/refopt
      - file: website/mlx_backend
  - caption: Contribute
    entries:
      - file: docs/architecture
      - file: CHANGELOG
