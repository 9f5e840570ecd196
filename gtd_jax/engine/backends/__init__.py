"""The back ends. Each plans the tiles of a batch, and holds the runs of a tile."""
