// Sphinx leaves each formula as \( TeX \) or \[ TeX \] in an element of the class "math".
document.addEventListener("DOMContentLoaded", () => {
  for (const element of document.querySelectorAll(".math")) {
    const tex = element.textContent.trim().slice(2, -2);
    katex.render(tex, element, { displayMode: element.tagName === "DIV", throwOnError: false });
  }
});
