"""The colours of the dark and light themes, for stylesheets and for drawn text alike."""

from dataclasses import dataclass

from rich.theme import Theme as RichTheme
from textual.theme import Theme


@dataclass(frozen=True)
class Palette:
    name: str
    code_theme: str
    background: str
    surface: str
    faint: str
    muted: str
    text: str
    accent: str
    draft: str
    draft_tint: str
    trunk: str
    error: str

    def widget_theme(self) -> Theme:
        return Theme(
            name=self.name,
            dark=self.name == "dark",
            primary=self.accent,
            accent=self.accent,
            success=self.draft,
            warning=self.trunk,
            error=self.error,
            foreground=self.text,
            background=self.background,
            surface=self.surface,
            panel=self.surface,
            variables={
                "border-blurred": self.faint,
                "text-muted": self.muted,
                "footer-background": self.background,
                "footer-description-foreground": self.muted,
                "block-cursor-background": f"{self.accent} 25%",
                "block-cursor-foreground": self.text,
                "block-cursor-text-style": "bold",
                "block-cursor-blurred-background": f"{self.accent} 25%",
                "scrollbar": self.faint,
                "scrollbar-background": self.surface,
            },
        )

    def text_styles(self) -> RichTheme:
        return RichTheme(
            {
                "page": f"{self.text} on {self.background}",
                "raised": f"{self.text} on {self.surface}",
                "faint": self.faint,
                "muted": self.muted,
                "figure": f"bold {self.text}",
                "accent": self.accent,
                "heading": f"bold {self.accent}",
                "good": self.draft,
                "warning": self.trunk,
                "error": self.error,
                "thinking": f"italic {self.muted}",
                # The underline carries the meaning where there is no colour.
                "xray.draft": f"underline {self.draft} on {self.draft_tint}",
                "xray.trunk": self.trunk,
                "markdown.code": f"{self.trunk} on {self.surface}",
                "markdown.block_quote": self.muted,
                "markdown.hr": self.faint,
                "markdown.item.bullet": self.accent,
                "markdown.item.number": self.accent,
                "markdown.link": self.accent,
                "markdown.link_url": self.muted,
                "markdown.table.border": self.faint,
                "markdown.table.header": "bold",
                **{f"markdown.h{level}": f"bold {self.accent}" for level in (1, 2)},
                **{f"markdown.h{level}": "bold" for level in (3, 4, 5, 6)},
            }
        )


PALETTES = {
    "dark": Palette(
        name="dark",
        code_theme="github-dark",
        background="#11141a",
        surface="#1b2029",
        faint="#343c4b",
        muted="#8791a3",
        text="#dde2ea",
        accent="#82aaff",
        draft="#72d9a5",
        draft_tint="#173028",
        trunk="#f2bd74",
        error="#ff7b86",
    ),
    "light": Palette(
        name="light",
        code_theme="xcode",
        background="#fcfcfa",
        surface="#eff1f4",
        faint="#cdd2db",
        muted="#646e7e",
        text="#222833",
        accent="#2c5fd1",
        draft="#0d7a4b",
        draft_tint="#dff3e7",
        trunk="#a3560a",
        error="#c62a3a",
    ),
}
