"""The generation loop. It knows no model family and no terminal."""
