// Replaces the form library's Markdown renderer, so that text from an agent card is never rendered as markup.
export const Markdown = ({ children }) => children;
export default Markdown;
